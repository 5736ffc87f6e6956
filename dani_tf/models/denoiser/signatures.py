"""The signatures of a denoiser's SavedModel."""

from collections.abc import Sequence
from functools import partial

import tensorflow as tf

from dani_tf.models.denoiser.basic_networks import SHAPE_MULTIPLE
from dani_tf.models.denoiser.noise_estimation import estimate_noise
from dani_tf.models.denoiser.postprocessing import apply_non_local_means, restore_edges
from dani_tf.models.denoiser.trainer import DenoiserEnsemble
from dani_tf.ops.filters import pad_symmetric
from dani_tf.ops.spectra import BLOCK_SIZE
from dani_tf.training.export import Signature

_VOLUME_SPEC = tf.TensorSpec((None, None, None))
_INPUT_SPECS = {"image": _VOLUME_SPEC, "magnitude": tf.TensorSpec((), tf.bool)}
_NOISE_SPECS = {"spectrum": tf.TensorSpec((BLOCK_SIZE,) * 3), "level": _VOLUME_SPEC, "white": tf.TensorSpec(())}
# A shorter axis, such as that of a single slice, is padded to this size by reflection.
_MIN_SIZE = 16


def build_signatures(snrs: Sequence[float], denoisers: DenoiserEnsemble) -> dict[str, Signature]:
    """`serving_default` for a 3D network, or one such as `snr_10` for each published one."""
    if denoisers.is_guided:
        return _build_guided_signatures(denoisers)

    def denoise_image(member_index: int, image: tf.Tensor, magnitude: tf.Tensor) -> dict[str, tf.Tensor]:
        shape = tf.shape(image)
        padding = -shape % [1 if snrs else SHAPE_MULTIPLE, SHAPE_MULTIPLE, SHAPE_MULTIPLE]
        padded = tf.pad(image, tf.stack([tf.zeros_like(padding), padding], 1))
        inputs = {"image": padded[None], "magnitude": tf.cast(magnitude, tf.float32)[None]}
        return {"denoised": tf.slice(denoisers.denoise_images(member_index, inputs)[0], [0, 0, 0], shape)}

    names = [f"snr_{snr:g}" for snr in snrs] or ["serving_default"]
    return {name: (partial(denoise_image, member_index), _INPUT_SPECS) for member_index, name in enumerate(names)}


def _build_guided_signatures(denoisers: DenoiserEnsemble) -> dict[str, Signature]:
    """`serving_default` is `estimate` and then `remove`. Called separately, they allow tiling of a large scan."""

    @tf.function(input_signature=[_VOLUME_SPEC], autograph=False)
    def estimate_parameters(image: tf.Tensor) -> dict[str, tf.Tensor]:
        return estimate_noise(image)._asdict()

    @tf.function(input_signature=[*_INPUT_SPECS.values(), *_NOISE_SPECS.values()], autograph=False)
    def remove_noise(
        image: tf.Tensor, magnitude: tf.Tensor, spectrum: tf.Tensor, level: tf.Tensor, white: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        shape = tf.shape(image)
        padded_shape = tf.maximum(shape + -shape % SHAPE_MULTIPLE, _MIN_SIZE)
        offset = tf.nn.relu(_MIN_SIZE - shape) // 2
        inputs = {
            "image": pad_symmetric(image / white, offset, padded_shape),
            "level": pad_symmetric(level, offset, padded_shape),
            "spectrum": spectrum,
            "magnitude": tf.cast(magnitude, tf.float32),
        }
        result = denoisers.denoise_images(0, {name: value[None] for name, value in inputs.items()})[0]
        result = apply_non_local_means(result, spectrum, inputs["level"])
        result = restore_edges(result, inputs["image"], tf.reduce_mean(spectrum) * inputs["level"] ** 2)
        return {"denoised": white * tf.slice(result, offset, shape)}

    def denoise_image(image: tf.Tensor, magnitude: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(remove_noise(image, magnitude, **estimate_parameters(image)))

    return {
        "serving_default": (denoise_image, _INPUT_SPECS),
        "estimate": (estimate_parameters, {"image": _VOLUME_SPEC}),
        "remove": (remove_noise, _INPUT_SPECS | _NOISE_SPECS),
    }
