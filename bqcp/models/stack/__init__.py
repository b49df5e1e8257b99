"""The parts of the model "auto": its members, and the stacks that combine them (stacked generalisation)."""
