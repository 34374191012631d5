"""`ar.lora`: a PEFT adapter, which is loaded whole or not at all."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipelines.engines.diffusers.lora import PEFT_CONFIG, HubLora
from pipelines.engines.pins import PEFT_WEIGHTS, adapter_weights
from pipelines.engines.weights import name_some, read_headers
from prompt_utils.errors import SettingsError


@dataclass(frozen=True)
class Adapter:
    folder: Path
    name: str = field(compare=False)  # As the user gave it.
    config: Any = field(compare=False)
    changes_base: bool = field(compare=False)  # If so, taking it out does not give the base model back.

    @classmethod
    def find(cls, source: str) -> "Adapter":
        from peft import PeftConfig  # Slow to import.

        try:
            hub = HubLora.named(adapter_weights(source))
            path = hub.download() if hub else Path(source).expanduser().absolute()
            folder = path.parent if path.name == PEFT_WEIGHTS else path
            if missing := [name for name in (PEFT_CONFIG, PEFT_WEIGHTS) if not (folder / name).is_file()]:
                raise FileNotFoundError(f"it has no {missing[0]}.")
            config, names = PeftConfig.from_pretrained(str(folder)), read_headers([folder / PEFT_WEIGHTS])
        except Exception as error:  # The errors of the hub and of safetensors have no narrower base.
            raise SettingsError(f"ar.lora={source} cannot be read as a PEFT adapter: {error}") from None
        # Prompt tuning and activated LoRA work through peft's own `forward`, which the engines do not call.
        if config.peft_type != "LORA" or config.alora_invocation_tokens:
            raise SettingsError(f"ar.lora={source} is another kind of adapter than LoRA or DoRA.")
        only_adds = all(".lora_" in name for name in names) and not config.layer_replication
        return cls(
            folder, source, config, not only_adds or config.init_lora_weights not in (True, False, "gaussian")
        )

    def attach(self, model: Any) -> Any:
        """Put its layers into the model, and return peft's handle on them."""
        from peft import PeftModel

        try:
            with warnings.catch_warnings():
                # We report keys ourselves, and a model on the meta device only has its shapes checked.
                warnings.filterwarnings("ignore", ".*(adapter keys|meta parameter)")
                adapted = PeftModel(model, self.config)
                report = adapted.load_adapter(str(self.folder), "default", torch_device="cpu")
        except (ValueError, RuntimeError) as error:
            problem = " ".join(str(error).split())[:400]
        else:
            faults = {"missing": report.missing_keys, "left over": report.unexpected_keys}
            if not any(faults.values()):
                return adapted.eval()
            problem = "; ".join(f"{fault}: {name_some(names)}" for fault, names in faults.items() if names)
        raise SettingsError(
            f"ar.lora={self.name} does not match ar.model. Use the base that it was trained on.\n  {problem}"
        )
