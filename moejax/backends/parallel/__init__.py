"""Expert parallelism (vExpert): sequences and experts divided among the devices of a mesh."""
