//! Runs the C and Fortran programs in `programs` on the interposer, under real MPI libraries.

mod collectives;
mod faults;
mod job;
mod libraries;
mod loading;
