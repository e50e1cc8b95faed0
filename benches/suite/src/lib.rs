//! The code that the criterion suite shares with the comparison against MPI: [`styles::CallStyle`].

pub mod styles;
