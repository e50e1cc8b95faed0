//! The interposer's state between `MPI_Init` and `MPI_Finalize`, and the route of each call.

use std::{
    ffi::c_int,
    ptr,
    sync::atomic::{
        AtomicPtr,
        Ordering::{AcqRel, Acquire, Release},
    },
    time::Instant,
};

use oxccl::{Communicator, ErrorKind};

use crate::{
    backing::ActiveBacking,
    backings::Backings,
    calls::{Context, Options},
    failure::{Failure, Stop, raise},
    function::Function,
    library::{Handle, Library, SUCCESS},
    progress::Progress,
    report::{Report, Route},
    types::Types,
};

/// Null before `MPI_Init`, and once `MPI_Finalize` has begun to shut MPI down.
static JOB: AtomicPtr<Job> = AtomicPtr::new(ptr::null_mut());

pub(crate) struct Job {
    /// Only rank 0 has a report.
    pub(crate) report: Option<Report>,
    /// `None` if every call is passed.
    pub(crate) joined: Option<Joined>,
}

/// A rank that has joined an oxccl job of all the ranks of `MPI_COMM_WORLD`.
pub(crate) struct Joined {
    pub(crate) mpi: &'static Library,
    /// No call is made on this communicator, so a mismatch never keeps it from having children.
    pub(crate) parent: Communicator,
    pub(crate) progress: Progress,
    pub(crate) backings: Backings,
    pub(crate) types: Types,
    pub(crate) options: Options,
}

impl Job {
    /// # Safety
    /// The result must not be used after the current MPI call has returned.
    #[inline(always)]
    unsafe fn current<'a>() -> Option<&'a Self> {
        // SAFETY: only `stop` frees the job, and no other thread may be in an MPI call by then.
        unsafe { JOB.load(Acquire).as_ref() }
    }

    /// Makes later calls use this job.
    pub(crate) fn publish(self) {
        JOB.store(Box::into_raw(Box::new(self)), Release);
    }
}

/// Prints the report, and leaves the oxccl job. Later calls are passed.
///
/// # Safety
/// No other thread may be in an MPI call.
pub(crate) unsafe fn stop() -> c_int {
    let job = JOB.swap(ptr::null_mut(), AcqRel);
    if job.is_null() {
        return SUCCESS;
    }
    // SAFETY: the pointer came from `publish`, and nothing else uses it now.
    let Job { report, joined } = *unsafe { Box::from_raw(job) };
    report.inspect(Report::print);
    let Some(Joined { mpi, parent, progress, backings, .. }) = joined else { return SUCCESS };
    // SAFETY: neither the backings nor the progress is used again.
    unsafe {
        // Leave the job first, so that a peer which still waits in a collective is told.
        let (states, logs) = backings.close();
        progress.drop_elsewhere((states, parent));
        match progress.stop().and_then(|()| logs.compare(mpi)) {
            Ok(None) => SUCCESS,
            Ok(Some(text)) => {
                let failure = Failure { kind: ErrorKind::Mismatch, text, is_repeated: false };
                raise(mpi, mpi.world, "MPI_Finalize", &failure);
                SUCCESS
            }
            Err(raised) => raised.0,
        }
    }
}

/// Calls `free`, which frees the communicator at `comm`, and returns its error code.
///
/// # Safety
/// `comm` must be a program's argument.
pub(crate) unsafe fn unregister(comm: *const Handle, free: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: this is inside an MPI call, and the handle has the ABI's size.
    unsafe {
        let joined = Job::current().and_then(|job| job.joined.as_ref());
        let Some(joined) = joined.filter(|_| !comm.is_null()) else { return free() };
        let comm = joined.mpi.abi.read_handle(comm.cast());
        joined.backings.while_freeing(comm, free).unwrap_or_else(|raised| raised.0)
    }
}

/// Gives a backing to a communicator that the program has just made, and returns an error code.
///
/// That takes a collective call of the MPI library. Here the ranks have just met anyway, whereas at
/// the communicator's first collective they would wait where oxccl cannot name a late rank.
///
/// # Safety
/// `comm` must point to the handle that a constructor has written.
pub(crate) unsafe fn register(comm: *const Handle) -> c_int {
    // SAFETY: this is inside an MPI call, and the handle has the ABI's size.
    unsafe {
        let Some(Job { joined: Some(joined), .. }) = Job::current() else { return SUCCESS };
        let comm = joined.mpi.abi.read_handle(comm.cast());
        joined.backings.find(comm, &joined.progress).map_or_else(|raised| raised.0, |_| SUCCESS)
    }
}

/// Makes a collective call on `comm`, through `take` or else through `pass`, and returns its error
/// code.
///
/// # Safety
/// `comm` must be a program's argument.
#[inline(always)]
pub(crate) unsafe fn route(
    function: Function,
    comm: Handle,
    take: impl FnOnce(&mut Context<'_>) -> Result<(), Stop>,
    pass: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: this is inside an MPI call.
    let Some(job) = (unsafe { Job::current() }) else { return pass() };
    let start = job.report.as_ref().map(|report| (report, Instant::now()));
    // SAFETY: the caller passes the program's argument.
    let taken = job.joined.as_ref().and_then(|joined| unsafe { joined.take(function, comm, take) });
    let code = taken.unwrap_or_else(pass);
    if let Some((report, start)) = start {
        report.record(function, if taken.is_some() { Route::Taken } else { Route::Passed }, start);
    }
    code
}

impl Joined {
    /// Returns the call's error code, or `None` if the call is to be passed.
    #[inline(always)]
    unsafe fn take(
        &self,
        function: Function,
        comm: Handle,
        take: impl FnOnce(&mut Context<'_>) -> Result<(), Stop>,
    ) -> Option<c_int> {
        let Self { mpi, parent, progress, backings, types, options } = self;
        let comm = mpi.abi.handle(comm);
        // SAFETY: the program may not free `comm` during a call on it.
        let backing = match unsafe { backings.find(comm, progress) } {
            Ok(backing) => backing?,
            Err(raised) => return Some(raised.0),
        };
        // SAFETY: this is a collective on the backing's communicator.
        let state = unsafe { backing.state() };
        let backing = ActiveBacking { backing, state, parent, progress };

        let derived = &Default::default();
        let mut context = Context { mpi, types, derived, backing, comm, options: *options };
        let stop = match take(&mut context) {
            Ok(()) => return Some(SUCCESS),
            Err(Stop::Refused(failure)) => context.backing.refuse(&failure),
            Err(stop) => stop,
        };

        // The state is not used from here on, since the error handler may make calls on `comm`.
        match stop {
            Stop::Pass => None,
            Stop::Raised(code) => Some(code),
            // SAFETY: `comm` has a backing, so it is a communicator.
            Stop::Failed(failure) | Stop::Refused(failure) => unsafe {
                Some(raise(mpi, comm, function.name(), &failure))
            },
        }
    }
}
