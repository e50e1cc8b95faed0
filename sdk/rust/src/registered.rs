//! Memory that networks keep registered from call to call.

use std::{
    fmt,
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

use oxccl_link::StableRange;

/// A buffer that networks such as RDMA register once, on first use, instead of once per message.
///
/// It works with any communicator, and each rank decides for itself whether to use one. A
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
    /// Borrowed from `owner`, which is boxed and is not used until the registration has ended.
    elements: NonNull<[T]>,
    owner: NonNull<B>,
    /// The elements are writable, so the type must be invariant in `T`.
    invariant: PhantomData<*mut T>,
}

// SAFETY: the value owns a `B`, and gives access only to the elements.
unsafe impl<T: Send, B: Send> Send for Registered<T, B> {}
// SAFETY: a shared reference gives only shared access to the elements, never to the `B`.
unsafe impl<T: Sync, B> Sync for Registered<T, B> {}

impl<T: 'static, B: AsMut<[T]> + 'static> Registered<T, B> {
    /// Takes ownership of a buffer. Nothing is pinned until a network uses the memory.
    pub fn new(buffer: B) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box is new, and this borrow is its only use until it is freed.
        let elements = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        let size = elements.len() * size_of::<T>();
        // SAFETY: the borrow outlives the registration. If `Self` is leaked, the memory is leaked
        // too.
        let registration = Some(unsafe { Registration::new(elements.cast().as_ptr(), size) });
        Self { registration, elements, owner, invariant: PhantomData }
    }
}

impl<T, B> Registered<T, B> {
    /// Ends the registration, and returns the buffer.
    pub fn into_inner(self) -> B {
        // SAFETY: `ManuallyDrop` ensures that `self` is never used or dropped again.
        unsafe { ManuallyDrop::new(self).end() }
    }

    /// # Safety
    /// Nothing may use `self` afterwards.
    unsafe fn end(&mut self) -> B {
        self.registration = None;
        // SAFETY: `owner` is the box that `new` leaked, and the caller guarantees that `elements`
        // is no longer used.
        *unsafe { Box::from_raw(self.owner.as_ptr()) }
    }
}

impl<T, B> Drop for Registered<T, B> {
    fn drop(&mut self) {
        // SAFETY: `drop` is the last use of `self`.
        unsafe { self.end() };
    }
}

impl<T, B> Deref for Registered<T, B> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `self` borrows the elements exclusively for its whole life.
        unsafe { self.elements.as_ref() }
    }
}

impl<T, B> DerefMut for Registered<T, B> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: `self` borrows the elements exclusively, and `&mut self` makes this access
        // unique.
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

/// Like [`Registered`], for memory that something else owns. Once it is dropped, no network has the
/// memory registered.
#[derive(Debug)]
pub struct Registration {
    _stable_range: StableRange,
}

impl Registration {
    /// Lets networks keep `size` bytes registered. The range may overlap another registration.
    ///
    /// # Safety
    /// The memory must not be freed or remapped until the registration is dropped. The registration
    /// must not be dropped while a call is using the memory.
    pub unsafe fn new(address: *const u8, size: usize) -> Self {
        // SAFETY: the caller guarantees that the memory stays mapped until this is dropped.
        Self { _stable_range: unsafe { StableRange::new(address, size) } }
    }
}
