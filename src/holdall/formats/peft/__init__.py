"""Adapters as PEFT keeps them: a folder with adapter_config.json and adapter_model.safetensors."""
