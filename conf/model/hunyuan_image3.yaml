description: HunyuanImage-3.0-Instruct, 80B. Thinks, rewrites, draws, edits and answers, on 4 or 8 GPUs.
notice: Tencent's licence for HunyuanImage-3 does not apply in the EU, the UK or South Korea.
bot_tasks: { text2img: think_recaption, img2img: think_recaption }

# Sampling is left to the checkpoint's generation_config.json. Tensor parallelism follows `devices`.
ar:
  model: tencent/HunyuanImage-3.0-Instruct
  engine: omni
  devices: [0, 1, 2, 3]
  batch_size: 16
  options: { gpu_memory_utilization: 0.75, max_num_batched_tokens: 32768 }
dit:
  model: tencent/HunyuanImage-3.0-Instruct
  engine: omni
  devices: [0, 1, 2, 3]
  options:
    parallel_config: { enable_expert_parallel: true }

topologies:
  ar_dit:
    ar: { batch_size: 8 } # Each finished thought's KV waits in /dev/shm for the image stage.
    dit: { devices: [4, 5, 6, 7] }

platforms:
  npu:
    ar:
      options: { max_num_batched_tokens: 8192 }
    dit:
      options: { gpu_memory_utilization: 0.65, max_num_batched_tokens: 32768 }
    topologies:
      ar:
        ar: { devices: [0, 1, 2, 3, 4, 5, 6, 7] }
      ar_dit:
        ar:
          options: { gpu_memory_utilization: 0.8 }
        dit:
          options:
            max_num_batched_tokens: 8192
            parallel_config: { enable_expert_parallel: false }
  xpu:
    ar:
      quantization: fp8
      options:
        gpu_memory_utilization: 0.95
        enable_expert_parallel: true
        worker_cls: vllm_omni.platforms.xpu.worker.xpu_ar_worker.XPUARWorker
    dit:
      quantization: fp8
      options: { gpu_memory_utilization: 0.9 }
    topologies:
      ar:
        ar: { devices: [0, 1, 2, 3, 4, 5, 6, 7] }
      dit:
        dit: { devices: [0, 1, 2, 3, 4, 5, 6, 7] }
      ar_dit:
        ar:
          options: { max_model_len: 8192, max_num_batched_tokens: 8192 } # Four cards leave little for KV.
