"""The denoising networks of a run, and their training step."""

import keras
import tensorflow as tf

from dani_tf.models.denoiser.basic_networks import BlindDenoiser, build_published_network
from dani_tf.models.denoiser.guided_network import GuidedDenoiser
from dani_tf.models.denoiser.settings import DenoiserSettings
from dani_tf.training.input_pipeline import Batch
from dani_tf.training.trainer import Logs, Trainer, build_muon_optimizer

# Added to a mean squared error before its logarithm, so that smaller errors are negligible. White matter is 1.
ERROR_FLOOR = 0.012**2


class DenoiserEnsemble(keras.Layer):
    """One published 2D network for each of `settings.snrs` or, without any, one 3D network.

    The 3D network is a `GuidedDenoiser` if `is_guided`, else a `BlindDenoiser`.
    """

    def __init__(self, settings: DenoiserSettings, *, is_guided: bool) -> None:
        super().__init__(dtype="float32")
        self.is_guided = is_guided
        network_class = GuidedDenoiser if is_guided else BlindDenoiser
        width = settings.width
        self.members = [build_published_network(width) for _ in settings.snrs] or [network_class(width)]
        self.built = True

    def denoise_images(self, member_index: int, inputs: Batch) -> tf.Tensor:
        """Apply one network to the `inputs` of `GuidedDenoiser`. The others use only `image` and `magnitude`."""
        return self.members[member_index](inputs if self.is_guided else [inputs["image"], inputs["magnitude"]])

    def call(self, batch: Batch) -> tf.Tensor:
        """The mean squared error (batch, member)."""
        noisy_images = tf.unstack(batch["noisy"], axis=1)
        images = [self.denoise_images(index, {**batch, "image": image}) for index, image in enumerate(noisy_images)]
        return tf.reduce_mean(tf.square(tf.stack(images, 1) - batch["target"][:, None]), [2, 3, 4])


class DenoiserTrainer(Trainer):
    """Minimises the mean squared error or, for a 3D network, its logarithm, which weights all noise levels equally."""

    def __init__(self, settings: DenoiserSettings, *, is_guided: bool) -> None:
        # On batches of mixed noise levels, Muon needs a fraction of Adam's steps.
        optimizer = (keras.optimizers.Adam if settings.snrs else build_muon_optimizer)(settings.learning_rate)
        super().__init__({"denoisers": DenoiserEnsemble(settings, is_guided=is_guided)}, {"denoisers": optimizer})
        self.uses_log_error = not settings.snrs

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        errors = self.networks["denoisers"](batch)
        return tf.reduce_mean(tf.math.log(errors + ERROR_FLOOR) if self.uses_log_error else errors)

    def train_step(self, batch: Batch) -> Logs:
        with tf.GradientTape() as tape:
            loss = self.compute_batch_loss(batch)
        self.apply_gradients(self.compute_gradients(tape, {"denoisers": loss}))
        return {"loss/total": loss}
