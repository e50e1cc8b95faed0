//! Vectorised reduction kernels.
