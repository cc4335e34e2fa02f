"""Pictures of a run's curves.

They are laid out here as SVG, and vl-convert turns that into pixels or a PDF. matplotlib takes a second to import and
as long again to draw, where `resumer plot` has half a second in all.
"""
