"""What all charts share."""

import io
import warnings

import matplotlib as mpl
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#767676"

# Around each function that draws: a `$` in a label is no formula.
styled = mpl.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})


def rendered(figure: Figure, kind: str) -> bytes:
    """As "png" or "svg". In SVG the text stays text, so the viewer's fonts draw any script."""
    with io.BytesIO() as file, warnings.catch_warnings(), mpl.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=kind, dpi=110, metadata={"Date": None} if kind == "svg" else None)
        return file.getvalue()
