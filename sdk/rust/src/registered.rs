//! Memory that networks keep registered from call to call.

use std::{
    fmt,
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

use oxccl_link::StableRange;

/// A buffer that networks such as RDMA register once, on first use, instead of for each message.
///
/// It works with any communicator, and each rank chooses for itself whether to use one. A
/// [`SharedBuffer`](crate::SharedBuffer) is kept registered already.
///
/// ```
/// use oxccl::{Registered, Sum};
///
/// let world = oxccl::init()?;
/// let mut gradients = Registered::new(vec![1.0_f32; 1 << 20]);
/// world.all_reduce_in_place(&mut gradients, Sum)?;
/// let gradients: Vec<f32> = gradients.into_inner();
/// assert_eq!(gradients[0], world.size() as f32);
/// # Ok::<(), oxccl::Error>(())
/// ```
///
/// It must own its memory, so that a registration cannot outlast it even if it is leaked:
///
/// ```compile_fail,E0597
/// let mut data = vec![1.0_f32; 1024];
/// std::mem::forget(oxccl::Registered::new(&mut data[..]));
/// ```
pub struct Registered<T, B = Vec<T>> {
    registration: Option<Registration>,
    /// Borrowed from the owner, which is boxed and not touched until the registration has ended.
    elements: NonNull<[T]>,
    owner: NonNull<B>,
    /// Elements can be written through it, so it is invariant in their type.
    invariant: PhantomData<*mut T>,
}

// SAFETY: it owns a `B`, and lends out only the elements.
unsafe impl<T: Send, B: Send> Send for Registered<T, B> {}
// SAFETY: as above.
unsafe impl<T: Sync, B> Sync for Registered<T, B> {}

impl<T: 'static, B: AsMut<[T]> + 'static> Registered<T, B> {
    /// Takes a buffer over. Nothing is pinned until a network uses it.
    pub fn new(buffer: B) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box is new, and this borrow is the only use of it until it is freed.
        let elements = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        let size = elements.len() * size_of::<T>();
        // SAFETY: the borrow outlasts the registration, and if this is leaked it never ends.
        let registration = Some(unsafe { Registration::new(elements.cast().as_ptr(), size) });
        Self { registration, elements, owner, invariant: PhantomData }
    }
}

impl<T, B> Registered<T, B> {
    /// Ends the registration, and gives the buffer back.
    pub fn into_inner(self) -> B {
        // SAFETY: this is never used or dropped again.
        unsafe { ManuallyDrop::new(self).end() }
    }

    /// # Safety
    /// Nothing may use `self` afterwards.
    unsafe fn end(&mut self) -> B {
        self.registration = None;
        // SAFETY: this is the box of `new`, and by the caller's promise the borrow is over.
        *unsafe { Box::from_raw(self.owner.as_ptr()) }
    }
}

impl<T, B> Drop for Registered<T, B> {
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        unsafe { self.end() };
    }
}

impl<T, B> Deref for Registered<T, B> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the elements are borrowed exclusively for as long as this lasts.
        unsafe { self.elements.as_ref() }
    }
}

impl<T, B> DerefMut for Registered<T, B> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { self.elements.as_mut() }
    }
}

impl<T, B> AsRef<[T]> for Registered<T, B> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T, B> AsMut<[T]> for Registered<T, B> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: fmt::Debug, B> fmt::Debug for Registered<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// As [`Registered`], for memory that something else owns. When it has been dropped, no network has
/// the memory registered.
#[derive(Debug)]
pub struct Registration {
    _lease: StableRange,
}

impl Registration {
    /// Lets networks keep `size` bytes registered. They may overlap those of another.
    ///
    /// # Safety
    /// The memory must not be freed or remapped until this is dropped, nor this be dropped while a
    /// call is using the memory.
    pub unsafe fn new(address: *const u8, size: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { _lease: unsafe { StableRange::new(address, size) } }
    }
}
