//! oxccl's collective algorithms.
