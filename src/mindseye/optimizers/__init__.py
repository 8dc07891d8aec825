"""Controller optimizers behind one protocol, and the gradient optimizers that all networks share."""
