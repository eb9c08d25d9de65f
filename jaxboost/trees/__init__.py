"""Trees and how they grow. This folder sees gradients and curvatures, never a loss."""
