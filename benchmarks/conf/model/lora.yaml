_target_: benchmarks.lora.model
