"""Attention within a tolerance: ‖out - exact‖ ≤ tolerance · ‖exact‖ for each sample and head, by a sampled estimate."""
