"""A survey of the attention calls of every diffusers denoiser."""
