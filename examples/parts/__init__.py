"""The pieces that the example programs are made of. They use only the public names of xnpy."""
