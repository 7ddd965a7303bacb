"""Loss weights: what each target counts for."""
