"""Factor graphs, potentials and evidence."""
