"""One file a family, chosen by the class of the model's pipeline."""

from examples.common.family import Family
from examples.dreambooth.families.flux import Flux
from examples.dreambooth.families.sd import SD
from examples.dreambooth.families.sd3 import SD3
from examples.dreambooth.families.sdxl import SDXL

FAMILIES: dict[str, type[Family]] = {
    "StableDiffusionPipeline": SD,
    "StableDiffusionXLPipeline": SDXL,
    "StableDiffusion3Pipeline": SD3,
    "FluxPipeline": Flux,
}
