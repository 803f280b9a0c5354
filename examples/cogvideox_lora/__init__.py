"""LoRA training for CogVideoX."""
