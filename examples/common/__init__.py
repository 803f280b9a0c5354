"""What both training scripts share: flags, batches, the loop and checkpoints."""
