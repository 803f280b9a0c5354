"""SD3 and SD3.5: rectified flow at shifted noise levels, conditioned on two CLIP encoders and T5."""

from torch import Tensor

from examples.common.family import Text
from examples.dreambooth.families.flow import Flow


class SD3(Flow):
    clip_names = ("text_encoder", "text_encoder_2")
    defaults = Flow.defaults | {
        "weighting_scheme": "logit_normal",
        "precondition_outputs": 1,
        "max_sequence_length": 77,
    }

    @property
    def shift(self) -> float:
        return self.pipe.scheduler.config.shift

    def embed(self, captions: list[str]) -> Text:
        states, _, pooled, _ = self.pipe.encode_prompt(
            captions,
            prompt_2=None,
            prompt_3=None,
            device=self.device,
            do_classifier_free_guidance=False,
            max_sequence_length=self.args.max_sequence_length,
        )
        return {"states": states, "pooled": pooled}

    def predict(self, noisy: Tensor, sigmas: Tensor, text: Text) -> Tensor:
        timesteps = sigmas * self.pipe.scheduler.config.num_train_timesteps
        return self.denoiser(noisy, text["states"], text["pooled"], timesteps).sample
