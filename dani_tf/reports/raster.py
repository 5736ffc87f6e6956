"""Composing and encoding figures. An image is uint8 RGB (row, column, 3), and a view is intensities (row, column)."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dani_tf.analysis.brain_crop import MAX_DISPLAY_INTENSITY

# The intensity change at which the tint saturates, as a fraction of white matter's intensity.
DEFAULT_CHANGE_LIMIT = 0.25
_DECREASE_RGB = (255, 90, 30)
_INCREASE_RGB = (50, 150, 255)
# A gamma below 1 and a dimmed background make small changes more visible.
_OPACITY_GAMMA = 0.8
_BACKGROUND_GAIN = 0.75
# The colour bar's background intensity, where white matter is 1.
_COLOUR_BAR_INTENSITY = 0.6


def convert_to_rgb(view: np.ndarray) -> np.ndarray:
    """Convert intensities with white matter at 1 to a greyscale RGB image."""
    return np.repeat(np.asarray(np.clip(view / MAX_DISPLAY_INTENSITY, 0, 1) * 255, np.uint8)[..., None], 3, axis=-1)


def concatenate_images(images: list[np.ndarray], axis: int = 1) -> np.ndarray:
    """Concatenate `images` along `axis`, each centred on black along the other axis."""
    other_axis = 1 - axis
    size = max(image.shape[other_axis] for image in images)
    padded = []
    for image in images:
        padding = size - image.shape[other_axis]
        widths = [(padding // 2, padding - padding // 2) if a == other_axis else (0, 0) for a in range(image.ndim)]
        padded.append(np.pad(image, widths))
    return np.concatenate(padded, axis)


def render_change_map(before: np.ndarray, after: np.ndarray, limit: float = DEFAULT_CHANGE_LIMIT) -> np.ndarray:
    """Render `after`, tinted orange where its intensity fell from `before` and blue where it rose, up to `limit`."""
    change = (after - before)[..., None]
    opacity = np.clip(np.abs(change) / limit, 0, 1) ** _OPACITY_GAMMA
    tint = np.where(change < 0, np.asarray(_DECREASE_RGB, np.float32), np.asarray(_INCREASE_RGB, np.float32))
    return np.asarray(_BACKGROUND_GAIN * convert_to_rgb(after) * (1 - opacity) + tint * opacity, np.uint8)


def add_title(image: np.ndarray, title: str, *, scale: int = 1) -> np.ndarray:
    """Add a black header with `title`. `scale` multiplies the header's height and the font size."""
    header_height = (8 + 20 * len(title.splitlines())) * scale
    padded = np.pad(image, ((header_height, 0), (0, 0), (0, 0)))
    return draw_texts(padded, {title: (image.shape[1] / 2, header_height / 2 + scale)}, 16 * scale)


def draw_texts(image: np.ndarray, positions: dict[str, tuple[float, float]], size: int) -> np.ndarray:
    """Draw each text in white, centred on its (x, y) in pixels, with the font size `size`."""
    canvas = Image.fromarray(image)
    for text, position in positions.items():
        ImageDraw.Draw(canvas).text(position, text, "white", ImageFont.load_default(size), "mm", align="center")
    return np.asarray(canvas)


def render_colour_bar(width: int, size: int, limit: float) -> np.ndarray:
    """Render the colour bar of `render_change_map`, with the font size `size`."""
    bar = np.tile(np.linspace(-limit, limit, width * 2 // 3), (size // 2, 1))
    padding = width - bar.shape[1]
    colours = render_change_map(_COLOUR_BAR_INTENSITY - bar, np.full_like(bar, _COLOUR_BAR_INTENSITY), limit)
    colour_bar = np.pad(colours, ((size // 2, 3 * size), (padding // 2, padding - padding // 2), (0, 0)))
    ticks = {f"{fraction * limit:+.0%}": (width / 2 + fraction * bar.shape[1] / 2, 1.8 * size) for fraction in (-1, 1)}
    return draw_texts(
        colour_bar,
        ticks | {"0": (width / 2, 1.8 * size), "of white matter's brightness": (width / 2, 3.1 * size)},
        size,
    )


def resize_to_height(image: np.ndarray, height: int) -> np.ndarray:
    size = (max(round(image.shape[1] * height / len(image)), 1), height)
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))


def encode_png(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=1, dpi=(300, 300))
    return buffer.getvalue()


def encode_gif(frames: list[np.ndarray], *, frame_ms: int = 400, last_frame_ms: int = 1200) -> bytes:
    """Encode greyscale RGB `frames` as a looping animation."""
    first, *others = (Image.fromarray(frame[..., 0]) for frame in frames)
    buffer = io.BytesIO()
    first.save(
        buffer,
        "GIF",
        save_all=True,
        append_images=others,
        loop=0,
        optimize=False,
        duration=[frame_ms] * len(others) + [last_frame_ms],
    )
    return buffer.getvalue()
