"""DreamBooth for SD 1.x and 2.x, SDXL, SD3 and Flux."""
