"""What follows attention in Flux.2's single blocks: a gated MLP's activation, joined to the attention output."""
