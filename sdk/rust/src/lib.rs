//! Collective communication across threads, processes and hosts.
