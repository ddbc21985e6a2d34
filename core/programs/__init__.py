"""Small typed programs, which stand for several elementwise ops and reductions along rows."""
