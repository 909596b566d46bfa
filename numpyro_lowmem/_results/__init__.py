"""`Run`: reading, selecting, joining, mapping, saving and reporting on the draws of a run."""
