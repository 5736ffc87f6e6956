"""The signatures of the `fast` preset's SavedModel."""

import tensorflow as tf

from dani_tf.models.ageing.graph_checks import check_rate_factor, check_request
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.velocity_net.graph_segmenter import GraphSegmenter
from dani_tf.models.velocity_net.model import STEPS_DIRECTORY
from dani_tf.models.velocity_net.network import VELOCITY_COUNT, VelocityFieldNetwork
from dani_tf.models.velocity_net.serving import GraphRequest, forecast_from_network, forecast_from_table
from dani_tf.ops.vector_fields import integrate_velocity
from dani_tf.training.export import Signature

Tensors = dict[str, tf.Tensor]


def build_signatures(metadata: ModelMetadata, network: VelocityFieldNetwork) -> dict[str, Signature]:
    """The model's functions, by name. The names of the signatures, their inputs and their outputs are a stored format.

    `serving_default` ages prepared images, and `paced` also takes a rate factor. An input with a default would not
    work: TensorFlow's Python loader and TensorFlow Serving's REST API both require every input. With a rate table,
    `labelled` also takes the images' labels. The rest are the intermediate steps that `simulate` calls.
    """
    grid = metadata.space.grid
    segmenter = GraphSegmenter(grid) if metadata.rate_table else None

    def build_request(inputs: Tensors) -> GraphRequest:
        check_request(metadata, inputs["diagnosis"], inputs["age"], inputs["target_age"])
        check_rate_factor(inputs["pace"])
        return GraphRequest(inputs["age"], inputs["diagnosis"], inputs["target_age"], inputs["pace"])

    # A `tf.function` is traced once, however many signatures call it.
    @tf.function(autograph=False)
    def run_network(image: tf.Tensor) -> tf.Tensor:
        return network.predict_velocities(image)

    @tf.function(autograph=False)
    def forecast_labelled(image: tf.Tensor, labels: tf.Tensor, **inputs: tf.Tensor) -> Tensors:
        request = build_request(inputs)
        return {"aged": forecast_from_table(metadata, network, image, labels, run_network(image), request)}

    @tf.function(autograph=False)
    def forecast_unlabelled(image: tf.Tensor, **inputs: tf.Tensor) -> Tensors:
        if segmenter:
            return forecast_labelled(image, segmenter(image), **inputs)
        request = build_request(inputs)
        return {"aged": forecast_from_network(grid, network, image, run_network(image), request)}

    def forecast_typical(image: tf.Tensor, **inputs: tf.Tensor) -> Tensors:
        return forecast_unlabelled(image, **inputs, pace=tf.ones_like(inputs["age"]))

    def predict_velocities(image: tf.Tensor) -> Tensors:
        return {"velocities": run_network(image), "stride": tf.constant(network.stride, tf.float32)}

    def compute_integration_times(age: tf.Tensor, diagnosis: tf.Tensor, target_age: tf.Tensor) -> Tensors:
        return {"travel": network.rate_conditioning(age, diagnosis, target_age)}

    def compute_displacement(**inputs: tf.Tensor) -> Tensors:
        displacement = integrate_velocity(network.combine_velocities(inputs["velocities"], inputs["travel"]))
        # This output has its components last.
        return {"offsets": tf.transpose(displacement, [0, 2, 3, 4, 1])}

    image_spec = {"image": tf.TensorSpec((None, *grid.shape))}
    age_specs = {
        "age": tf.TensorSpec([None]),
        "diagnosis": tf.TensorSpec([None], tf.int32),
        "target_age": tf.TensorSpec([None]),
    }
    request_specs = age_specs | {"pace": tf.TensorSpec([None])}
    steps: dict[str, Signature] = {
        "velocities": (predict_velocities, image_spec),
        "travel": (compute_integration_times, age_specs),
    }
    signatures: dict[str, Signature] = {
        "serving_default": (forecast_typical, image_spec | age_specs),
        "paced": (lambda **inputs: forecast_unlabelled(**inputs), image_spec | request_specs),
        **steps,
    }
    if metadata.rate_table:
        labels_spec = {"labels": tf.TensorSpec((None, *grid.shape), tf.uint8)}
        signatures["labelled"] = lambda **inputs: forecast_labelled(**inputs), image_spec | labels_spec | request_specs
        return signatures | {f"{STEPS_DIRECTORY}/{name}": step for name, step in steps.items()}
    field_specs = {
        "velocities": tf.TensorSpec((None, VELOCITY_COUNT, 3, *network.field_shape)),
        "travel": tf.TensorSpec((None, VELOCITY_COUNT + 1)),
    }
    return signatures | {"offsets": (compute_displacement, field_specs)}
