"""MeanVoiceFlow2: a one-step student and a light content encoder, learnt jointly from a teacher."""

import copy

import torch
from torch import Tensor
from torch.nn import functional

from meanvc_core.nn.encoders import prosody_of
from meanvc_core.nn.model import LAG_SAMPLES, VoiceConverter
from meanvc_core.nn.timbre import Timbre
from meanvc_core.runtime.bundle import WEIGHTS, Bundle
from meanvc_core.training.batch import draw_batch
from meanvc_core.training.chance import happens, uniform
from meanvc_core.training.config import DistilConfig, TrainingError
from meanvc_core.training.discriminator import Discriminator
from meanvc_core.training.examples import Examples, Supply
from meanvc_core.training.flows.default import DefaultFlow
from meanvc_core.training.losses import least_squares
from meanvc_core.training.mean_flow import Draw, adaptive_loss, sample
from meanvc_core.training.speaking import at_pitch, usual_pitch
from meanvc_core.training.stage import Learner, Terms, learn_against
from meanvc_core.training.stages.converter import ConverterStage

VOICE = (*Timbre._fields, "cleanness")
ENCODER_RATE = 4  # times the decoder's, which has far less to learn


class Distil(ConverterStage):
    def __init__(self, config: DistilConfig, device: torch.device) -> None:
        super().__init__(config, device)
        if (bundle := Bundle.find(config.teacher)).manifest.flow:
            raise TrainingError("The teacher must be a model of the default architecture.")
        self.config, self.model = config, VoiceConverter.load(bundle.folder / WEIGHTS).to(device)
        # A regressor gives the same mel however many steps it is asked for.
        self._teacher_steps = config.teacher_steps if self.model.decoder.noise_inputs else 1
        self.teacher = DefaultFlow(copy.deepcopy(self.model)).to(device)
        del self.model.content.trunk.blocks[config.content_blocks :]
        self.student = DefaultFlow(self.model).to(device)
        self.discriminator = Discriminator(self.teacher).to(device)
        self.examples, rate = Supply(self._teach, config.pool_batches), config.learning_rate
        self.critic = Learner(self.discriminator.trained(), rate, warms_up=False)
        self.students = [
            Learner(self.model.content.parameters(), ENCODER_RATE * rate),
            Learner(self.student.trained(), rate),
        ]
        self.learners = [*self.students, self.critic]

    def step(self, index: int) -> Terms:
        own, config = self.examples(), self.config
        self.student.take_turn(index)
        # Conditioning augmentation: some content comes from the teacher's speech in a third voice.
        disguised = happens(own["mel"], config.batch.round_trips)[..., None]
        content, _ = self.model.content(torch.where(disguised, own["other_fbank"], own["fbank"]))
        target, taught = _converted(own), own["taught"]
        made = sample(self.student.field(target | {"content": content}), own["noise"])

        # Real speech is rebuilt from any level of noise, straight to the end of the flow.
        draw = Draw.like(own["mel"], instant_share=0)
        noisy, field = draw.noisy(own["mel"]), self.student.field(own | {"content": content})
        rebuilt = noisy - draw.t[:, None, None] * field(noisy, draw.t, 0 * draw.r)

        # The critic sees the student's mel mixed with the teacher's, and both under noise.
        mixed, draw = torch.lerp(taught, made, uniform(made, 0, 1)[..., None]), Draw.like(made, 1)
        of_taught, of_mixed = (self.discriminator(target, x, draw) for x in (taught, mixed))
        critic = least_squares(of_taught, 1) + least_squares(of_mixed, 0)
        terms = {
            "conversion": adaptive_loss(made - taught)[0],
            "reconstruction": adaptive_loss(rebuilt - own["mel"])[0],
            "realism": least_squares(of_mixed, 1),
            "features": (content - own["content"]).square().mean(),
        }
        loss = torch.stack([weight * terms[name] for name, weight in config.losses]).sum()
        learn_against(self.students, loss, self.critic, critic)
        return terms | {"critic": critic}

    @torch.no_grad()
    def _teach(self) -> Examples:
        own = self.teacher.hear(draw_batch(self.sampler, self.config.batch), round_trips=0)
        own |= _other_voices(own, rolled=1) | {"noise": torch.randn_like(own["mel"])}
        taught = sample(self.teacher.field(_converted(own)), own["noise"], self._teacher_steps)
        third = _converted(own | _other_voices(own, rolled=-1))
        wave = self.teacher.speak(
            third, sample(self.teacher.field(third), torch.randn_like(taught))
        )
        spectra, _ = self.model.front(functional.pad(wave[:, LAG_SAMPLES:], (0, LAG_SAMPLES)))
        # Its last token is still to be spoken, so the source's stands in.
        fbank = torch.cat([spectra.fbank[:, :-2], own["fbank"][:, -2:]], 1)
        return own | {"taught": taught, "other_fbank": fbank}


def _other_voices(own: Examples, rolled: int) -> Examples:
    """Another example's voice for each, and its own prosody at that one's pitch."""
    prosody = prosody_of(own)
    moved: Tensor = torch.cat(at_pitch(prosody, usual_pitch(prosody).roll(rolled, 0)), -1)
    voices = {name: own[name].roll(rolled, 0) for name in VOICE}
    return {f"to_{name}": part for name, part in (voices | {"prosody": moved}).items()}


def _converted(own: Examples) -> Examples:
    return own | {name: own[f"to_{name}"] for name in (*VOICE, "prosody")}
