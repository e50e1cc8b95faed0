//! The MPI functions that the interposer takes.

use oxccl_abi::Collective;

macro_rules! functions {
    ($($name:ident => $collective:ident,)*) => {
        /// A blocking collective, in either its `int` form or its `_c` form.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types, reason = "these are MPI's names")]
        pub(crate) enum Function {
            $($name,)*
        }

        impl Function {
            /// In the order of their values.
            pub(crate) const ALL: &[Self] = &[$(Self::$name),*];

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$name => concat!("MPI_", stringify!($name)),)*
                }
            }

            /// The collective that does the same in oxccl.
            #[inline(always)]
            pub(crate) fn collective(self) -> Collective {
                match self {
                    $(Self::$name => Collective::$collective,)*
                }
            }
        }
    };
}

functions! {
    Allgather => ALL_GATHER,
    Allgatherv => ALL_GATHER_V,
    Allreduce => ALL_REDUCE,
    Alltoall => ALL_TO_ALL,
    Alltoallv => ALL_TO_ALL_V,
    Barrier => BARRIER,
    Bcast => BROADCAST,
    Exscan => EXSCAN,
    Gather => GATHER,
    Gatherv => GATHER_V,
    Reduce => REDUCE,
    Reduce_scatter => REDUCE_SCATTER_V,
    Reduce_scatter_block => REDUCE_SCATTER,
    Scan => SCAN,
    Scatter => SCATTER,
    Scatterv => SCATTER_V,
}
