"""The segmentation network."""

import keras
from keras import layers

from dani_tf.models.layers.convolution import MatrixConvolution
from dani_tf.models.layers.unet import SubpixelUpsampling
from data_tools.anatomy.atlas import ATLAS_STRUCTURE_COUNT

# One for each structure, and one for the hemisphere.
CHANNEL_COUNT = ATLAS_STRUCTURE_COUNT + 1


def build_segmenter() -> keras.Model:
    """Build a residual U-Net from an image at 2 mm and an atlas prior at 4 mm to logits at 2 mm.

    Axes are (batch, slice, row, column, channel), and the image's spatial sizes are multiples of 8. The outputs are a
    logit for each structure, then one for the right hemisphere. Most weights are at the coarse levels, where they are
    cheapest to apply.
    """
    image = keras.Input((None, None, None, 1))
    prior = keras.Input((None, None, None, CHANNEL_COUNT))
    at_2mm = MatrixConvolution(16, relu=True)(MatrixConvolution(16, relu=True)(image))
    at_4mm = _apply_residual_block(MatrixConvolution(32, stride=2, relu=True)(at_2mm) + MatrixConvolution(32, 1)(prior))
    at_8mm = _apply_residual_block(MatrixConvolution(48, stride=2, relu=True)(at_4mm))
    at_16mm = _apply_residual_block(MatrixConvolution(64, stride=2, relu=True)(at_8mm))

    features = _apply_residual_block(_merge_skip_connection(at_16mm, at_8mm))
    features = _apply_residual_block(_merge_skip_connection(features, at_4mm))
    features = MatrixConvolution(32, relu=True)(_merge_skip_connection(features, at_2mm))
    return keras.Model([image, prior], MatrixConvolution(CHANNEL_COUNT, 1)(features), name="segmenter")


def _apply_residual_block(features: keras.KerasTensor) -> keras.KerasTensor:
    width = features.shape[-1]
    residual = MatrixConvolution(width, zero_init=True)(MatrixConvolution(width, relu=True)(features))
    return layers.ReLU()(features + residual)


def _merge_skip_connection(coarse: keras.KerasTensor, fine: keras.KerasTensor) -> keras.KerasTensor:
    width = fine.shape[-1]
    return MatrixConvolution(width, relu=True)(SubpixelUpsampling(width, is_2d=False)(coarse) + fine)
