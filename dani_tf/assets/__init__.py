"""The bundled models. `scripts/` rebuilds them, and NOTICE.md gives their terms."""

from pathlib import Path

SEGMENTER = Path(__file__).parent / "segmenter"
AGEING = Path(__file__).parent / "ageing"
PUBLISHED_RATES = Path(__file__).parent / "published_rates.csv"
VOLUME_LIMITS = Path(__file__).parent / "volume_limits.csv"
CENTILES = Path(__file__).parent / "centiles.json"
DENOISER = SEGMENTER.with_name("denoiser")
COORDINATE_NET = Path(__file__).parent / "coordinate_net.npz"
