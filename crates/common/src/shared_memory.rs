//! Memory that another process can read: an anonymous file, divided into slots of one size that are reused.
//!
//! The file is on no disk, and nobody can change its size. A reader does not take part in allocation, so a slot may be
//! reused while it is being read. Each slot therefore ends with a tag that changes before its data does. A reader that
//! copies the data, and then still finds the tag that it was given, has the right bytes.

use std::{
    fs::{File, Permissions},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::PermissionsExt,
    },
    sync::atomic::{Ordering, fence},
};

use memmap2::MmapMut;
use parking_lot::Mutex;

const TAG_BYTES: usize = size_of::<u64>();
/// Slots start at multiples of this size, so that whole pages can be returned to the system.
const PAGE_BYTES: usize = 4096;

/// A fixed number of slots in one anonymous file. The memory stays mapped until the process ends.
pub struct SharedMemory {
    file: File,
    read_only: File,
    /// The address at which the file is mapped.
    start: usize,
    slot_bytes: usize,
    /// The most free slots that keep their pages. The others return them to the system.
    max_resident_free: usize,
    state: Mutex<SlotState>,
}

struct SlotState {
    resident_free: Vec<&'static mut [u8]>,
    released_free: Vec<&'static mut [u8]>,
    /// The current tag of each slot.
    tags: Vec<u64>,
    last_tag: u64,
}

/// One allocated slot, which becomes free on drop.
pub struct Slot {
    memory: &'static SharedMemory,
    bytes: &'static mut [u8],
}

/// The place in the file at which another process finds some bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Location {
    /// The position of the first byte.
    pub position: u64,
    /// The position of the slot's tag, which is 8 bytes in big-endian order.
    pub tag_position: u64,
    /// The value of the tag for as long as the slot holds these bytes.
    pub tag: u64,
}

impl SharedMemory {
    /// Creates `slots` slots of at least `capacity` bytes. A slot takes no memory until it is used.
    pub fn create(slots: usize, capacity: usize, max_resident_free: usize) -> io::Result<Self> {
        let slot_bytes = (capacity + TAG_BYTES).next_multiple_of(PAGE_BYTES);
        let file = system::create_sealed(slots.saturating_mul(slot_bytes) as u64)?;
        // A process that has a descriptor can open the file again through /proc, with any access that the mode allows.
        file.set_permissions(Permissions::from_mode(0o444))?;
        let read_only = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        #[allow(
            unsafe_code,
            reason = "the size is sealed, and only root or this process's own user could change the contents"
        )]
        let map = Box::leak(Box::new(unsafe { MmapMut::map_mut(&file) }?));
        let start = map.as_ptr().addr();
        let state = SlotState {
            resident_free: Vec::new(),
            released_free: map.chunks_exact_mut(slot_bytes).rev().collect(),
            tags: vec![0; slots],
            // The random start keeps a tag from matching in the memory of an earlier process.
            last_tag: crate::runtime::random() >> 1,
        };
        Ok(Self { file, read_only, start, slot_bytes, max_resident_free, state: Mutex::new(state) })
    }

    /// Returns a read-only descriptor of the file, to pass to another process.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.read_only.as_fd()
    }

    /// Returns a slot with arbitrary contents, or `None` if all are in use.
    pub fn allocate(&'static self) -> Option<Slot> {
        let mut state = self.state.lock();
        let bytes = state.resident_free.pop().or_else(|| state.released_free.pop())?;
        state.last_tag += 1;
        let tag = state.last_tag;
        state.tags[(bytes.as_ptr().addr() - self.start) / self.slot_bytes] = tag;
        drop(state);
        bytes[self.slot_bytes - TAG_BYTES..].copy_from_slice(&tag.to_be_bytes());
        // Readers must see the new tag before any of the new data.
        fence(Ordering::SeqCst);
        Some(Slot { memory: self, bytes })
    }

    /// Returns the location of some bytes, or `None` if they are not in this memory.
    pub fn locate(&self, bytes: &[u8]) -> Option<Location> {
        let position = bytes.as_ptr().addr().checked_sub(self.start)?;
        let slot = position / self.slot_bytes;
        let tag = *self.state.lock().tags.get(slot)?;
        let tag_position = (slot + 1) * self.slot_bytes - TAG_BYTES;
        Some(Location { position: position as u64, tag_position: tag_position as u64, tag })
    }

    fn free(&self, bytes: &'static mut [u8]) {
        let mut state = self.state.lock();
        if state.resident_free.len() < self.max_resident_free {
            return state.resident_free.push(bytes);
        }
        drop(state);
        // Releasing the pages zeroes the data, so the tag must change first.
        bytes[self.slot_bytes - TAG_BYTES..].fill(0);
        fence(Ordering::SeqCst);
        let position = bytes.as_ptr().addr() - self.start;
        let _pages_stay_on_failure = system::release_pages(&self.file, position as u64, self.slot_bytes as u64);
        self.state.lock().released_free.push(bytes);
    }
}

impl AsRef<[u8]> for Slot {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - TAG_BYTES]
    }
}

impl AsMut<[u8]> for Slot {
    fn as_mut(&mut self) -> &mut [u8] {
        let capacity = self.bytes.len() - TAG_BYTES;
        &mut self.bytes[..capacity]
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.memory.free(std::mem::take(&mut self.bytes));
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::{fs::File, io};

    use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};

    pub fn create_sealed(size: u64) -> io::Result<File> {
        let file = File::from(memfd_create("coldlog-blocks", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(size)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    pub fn release_pages(file: &File, position: u64, length: u64) -> io::Result<()> {
        Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, position, length)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::{fs::File, io};

    pub fn create_sealed(_size: u64) -> io::Result<File> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "shared memory needs Linux"))
    }

    pub fn release_pages(_file: &File, _position: u64, _length: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    fn memory(slots: usize, max_resident_free: usize) -> &'static SharedMemory {
        Box::leak(Box::new(SharedMemory::create(slots, 10_000, max_resident_free).unwrap()))
    }

    /// Reads one byte as another process would. Returns `None` if the slot's tag has changed.
    fn read(memory: &SharedMemory, location: Location) -> Option<u8> {
        let mut byte = [0];
        let mut tag = [0; TAG_BYTES];
        memory.read_only.read_exact_at(&mut byte, location.position).unwrap();
        memory.read_only.read_exact_at(&mut tag, location.tag_position).unwrap();
        (u64::from_be_bytes(tag) == location.tag).then_some(byte[0])
    }

    #[test]
    fn a_reader_notices_that_a_slot_was_reused_even_for_the_same_bytes() {
        let memory = memory(1, 1);
        let mut slot = memory.allocate().unwrap();
        slot.as_mut().fill(7);
        let location = memory.locate(slot.as_ref()).unwrap();
        assert!(memory.allocate().is_none());
        drop(slot);
        assert_eq!(read(memory, location), Some(7));
        let _reused = memory.allocate().unwrap();
        assert_eq!(read(memory, location), None);
    }

    #[test]
    fn free_slots_beyond_the_limit_return_their_pages() {
        let memory = memory(2, 0);
        let mut slot = memory.allocate().unwrap();
        slot.as_mut().fill(7);
        let location = memory.locate(slot.as_ref()).unwrap();
        assert!(memory.file.metadata().unwrap().blocks() > 0);
        drop(slot);
        assert_eq!((read(memory, location), memory.file.metadata().unwrap().blocks()), (None, 0));
    }

    #[test]
    fn other_bytes_have_no_location_and_the_file_cannot_be_truncated_or_written() {
        let memory = memory(1, 1);
        assert_eq!(memory.locate(b"elsewhere"), None);
        assert!(memory.file.set_len(0).is_err());
        assert!(memory.read_only.write_at(b"x", 0).is_err());
    }
}
