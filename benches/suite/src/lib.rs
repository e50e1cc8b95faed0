//! What the criterion suite shares with the comparison against MPI.

pub mod ways;
