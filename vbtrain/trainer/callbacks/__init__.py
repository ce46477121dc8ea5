"""The callbacks that every Trainer has."""
