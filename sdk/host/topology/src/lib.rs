//! Where the ranks of a job are.
