"""vLLM-Omni's command. Its speech routes import torchaudio, whose wheel needs a CUDA torch, and go unused."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

for name in "torchaudio", "torchaudio.functional":
    sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))

if __name__ == "__main__":
    from vllm_omni.entrypoints.cli.main import main

    main()
