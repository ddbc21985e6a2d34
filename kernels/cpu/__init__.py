"""CPU kernels: plain Python in the vector language of `language`, which `frontend` turns into LLVM IR."""
