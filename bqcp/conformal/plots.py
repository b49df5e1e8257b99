"""Pictures of sets, diagnostics and the posterior of a loss."""
