"""The measurements behind `intattn bench`. Only ratios from one run mean anything, so contestants take turns."""
