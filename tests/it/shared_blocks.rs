//! Tests that the sidecar shares blocks with a reader on the Unix socket, as cache files or in shared memory, instead
//! of sending their bytes.

use std::{
    fs::{self, File},
    io::IoSliceMut,
    mem::MaybeUninit,
    os::unix::{
        fs::{FileExt, PermissionsExt},
        net::UnixStream,
    },
};

use coldlog::v1::{BlockFile, ReadRequest, ReadResponse};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tonic::Streaming;

use crate::support::{
    MIB,
    archive::{Archive, files_under},
    expect::assert_same_bytes,
    kafka::segment::Segment,
    node::Node,
    sidecar::Sidecar,
    wait::{until, with_timeout},
};

async fn on_socket(node: Node) -> Sidecar {
    Sidecar::start(node, &["--listen", "unix:s", "--http", "127.0.0.1:0"]).await
}

async fn start_read(sidecar: &Sidecar, segment: &Segment, position: usize) -> Streaming<ReadResponse> {
    let name = Some(segment.to_proto());
    let length = Some(MIB as u64);
    let request =
        ReadRequest { segment: name, position: position as u64, length, accepts_files: true, accepts_memory: false };
    with_timeout("a read", sidecar.segments().read(request)).await.unwrap().into_inner()
}

/// Requests 1 MiB and checks all the data and files in the response. Returns the next position and the files.
async fn read(sidecar: &Sidecar, segment: &Segment, mut position: usize) -> (usize, Vec<BlockFile>) {
    let mut replies = start_read(sidecar, segment, position).await;
    let mut files = Vec::new();
    while let Some(reply) = with_timeout("a reply", replies.message()).await.unwrap() {
        assert!(files.is_empty() && reply.data.is_empty() != reply.files.is_empty());
        assert_same_bytes(&reply.data, &segment.bytes[position..][..reply.data.len()]);
        position += reply.data.len();
        for file in &reply.files {
            let bytes = fs::read(&file.path).unwrap();
            let start = position / MIB * MIB;
            assert_same_bytes(&bytes, &segment.bytes[start..segment.bytes.len().min(start + MIB)]);
            let expected = (start as u64, bytes.len() as u32, crc_fast::crc32_iscsi(&bytes));
            assert_eq!((file.position, file.length, file.crc32c), expected);
            position = start + bytes.len();
        }
        files = reply.files;
    }
    (position, files)
}

/// Reads the whole segment. Returns the number of calls and the number of files.
async fn scan(sidecar: &Sidecar, segment: &Segment) -> (usize, usize) {
    let mut position = 0;
    let mut calls = 0;
    let mut files = 0;
    while position < segment.bytes.len() {
        let (next, shared) = read(sidecar, segment, position).await;
        position = next;
        calls += 1;
        files += shared.len();
    }
    (calls, files)
}

async fn fill_disk(sidecar: &Sidecar, segment: &Segment) {
    until("the disk cache to fill", async || {
        sidecar.assert_reads(segment).await;
        cached(sidecar, "disk").await >= segment.bytes.len()
    })
    .await;
}

async fn cached(sidecar: &Sidecar, tier: &str) -> usize {
    sidecar.metric(&format!("coldlog_cache_bytes{{tier=\"{tier}\"}}")).await as usize
}

#[tokio::test]
async fn a_scan_gets_many_cache_files_per_call_and_a_seek_only_those_it_needs() {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 64 * MIB + 1000);
    archive.seed([&segment]).await;
    let sidecar = on_socket(archive.node().cache("4MiB", "1GiB")).await;
    fill_disk(&sidecar, &segment).await;

    let sidecar = on_socket(sidecar.stop().await).await;
    assert_eq!(read(&sidecar, &segment, 40 * MIB + 7).await.1.len(), 2);
    let (calls, files) = scan(&sidecar, &segment).await;
    assert!(files >= 64 && calls <= 20, "{files} files in {calls} calls");
    assert!(cached(&sidecar, "memory").await < MIB);
}

#[tokio::test]
async fn cache_files_are_not_shared_over_tcp_or_for_encrypted_segments() {
    let segment = Segment::of_size("orders", 3 * MIB);
    for is_encrypted in [false, true] {
        let archive = Archive::directory().await;
        let rule = if is_encrypted { "[[topics]]\nmatch = '*'\nencryption_key = 'main'" } else { "" };
        let configured = archive.node().key("main", 1).with(rule);
        let sidecar = if is_encrypted { on_socket(configured).await } else { configured.serve().await };
        sidecar.copy(&segment).await.unwrap();
        fill_disk(&sidecar, &segment).await;
        assert_eq!(scan(&sidecar, &segment).await.1, 0);
    }
}

/// Receives the sidecar's shared memory, as the plugin does.
fn receive_memory(sidecar: &Sidecar) -> File {
    let socket = UnixStream::connect(sidecar.node.root().join("s.mem")).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attachments = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut attachments, RecvFlags::empty()).unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = attachments.drain().next() else { panic!() };
    descriptors.next().unwrap().into()
}

/// Requests one block, and returns its slot in shared memory.
async fn slot_of(sidecar: &Sidecar, segment: &Segment, block: usize) -> BlockFile {
    slots_from(sidecar, segment, block).await.remove(0)
}

/// Requests one block, and returns its slot and those of any further blocks that the sidecar shares.
async fn slots_from(sidecar: &Sidecar, segment: &Segment, block: usize) -> Vec<BlockFile> {
    let request = ReadRequest {
        segment: Some(segment.to_proto()),
        position: (block * MIB) as u64,
        length: Some(1),
        accepts_files: true,
        accepts_memory: true,
    };
    let mut replies = with_timeout("a read", sidecar.segments().read(request)).await.unwrap().into_inner();
    with_timeout("a reply", replies.message()).await.unwrap().unwrap().files
}

/// Copies a block from shared memory. Returns `None` if its slot was reused.
fn copy_slot(memory: &File, block: &BlockFile) -> Option<Vec<u8>> {
    let slot = block.slot.unwrap();
    let mut bytes = vec![0; block.length as usize];
    let mut tag = [0; 8];
    memory.read_exact_at(&mut bytes, slot.position).unwrap();
    memory.read_exact_at(&mut tag, slot.tag_position).unwrap();
    (u64::from_be_bytes(tag) == slot.tag).then_some(bytes)
}

#[tokio::test]
async fn shared_memory_holds_the_original_bytes_of_any_segment_until_their_slot_is_reused() {
    let segment = Segment::of_size("orders", 24 * MIB);
    for rule in ["", "[[topics]]\nmatch = '*'\nencryption_key = 'main'\ncompression = 'zstd'"] {
        let archive = Archive::directory().await;
        let sidecar = on_socket(archive.node().key("main", 1).cache("4MiB", "0").with(rule)).await;
        sidecar.copy(&segment).await.unwrap();
        let memory = receive_memory(&sidecar);

        let first = slot_of(&sidecar, &segment, 0).await;
        assert_same_bytes(&copy_slot(&memory, &first).unwrap(), &segment.bytes[..MIB]);
        assert_eq!(first.crc32c, crc_fast::crc32_iscsi(&segment.bytes[..MIB]));
        // Reading backwards starts no read-ahead, so few slots are in use.
        for block in (1..23).rev() {
            slot_of(&sidecar, &segment, block).await;
        }
        assert!(copy_slot(&memory, &first).is_none());
    }
}

#[tokio::test]
async fn a_fast_reader_does_not_evict_the_blocks_that_are_leased_to_a_slow_one() {
    let archive = Archive::directory().await;
    let slow = Segment::of_size("slow", 64 * MIB);
    let fast = Segment::of_size("fast", 64 * MIB);
    archive.seed([&slow, &fast]).await;
    let sidecar = on_socket(archive.node().cache("32MiB", "0")).await;
    let memory = receive_memory(&sidecar);
    let mut leased = Vec::new();
    let mut block = 0;
    while leased.len() < 2 {
        leased = slots_from(&sidecar, &slow, block).await;
        block += leased.len();
        let downloaded = async || sidecar.metric("coldlog_downloaded_bytes_total").await as usize;
        until("the read-ahead", async || block < 6 || downloaded().await >= (block + 3) * MIB).await;
    }
    // This reader passes twice the size of the cache through it.
    for block in (0..63).rev() {
        slot_of(&sidecar, &fast, block).await;
    }
    assert!(copy_slot(&memory, &leased[0]).is_none());
    assert!(leased[1..].iter().all(|block| copy_slot(&memory, block).is_some()));
}

#[tokio::test]
async fn shared_memory_is_read_only_and_its_socket_is_as_private_as_the_other() {
    let archive = Archive::directory().await;
    let sidecar = on_socket(archive.node()).await;
    let memory = receive_memory(&sidecar);
    assert!(memory.write_at(b"x", 0).is_err() && memory.set_len(0).is_err());
    let socket = sidecar.node.root().join("s.mem");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o660);

    // A killed sidecar leaves the socket file behind, and the next one replaces it.
    let sidecar = on_socket(sidecar.kill().await).await;
    receive_memory(&sidecar);
    let _node = sidecar.stop().await;
    assert!(!socket.exists());
}

#[tokio::test]
async fn a_disk_cache_smaller_than_the_memory_costs_no_second_download() {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 96 * MIB);
    archive.seed([&segment]).await;
    for disk in ["512KiB", "8MiB"] {
        let sidecar = on_socket(archive.node().cache("256MiB", disk)).await;
        // The test does not open the files, because such a small cache may have evicted them already.
        for position in (0..segment.bytes.len()).step_by(MIB) {
            with_timeout("a reply", start_read(&sidecar, &segment, position).await.message()).await.unwrap();
        }
        let downloaded = sidecar.metric("coldlog_downloaded_bytes_total").await as usize;
        assert!(downloaded < 97 * MIB, "{downloaded} bytes with {disk}");
    }
}

#[tokio::test]
async fn a_scan_falls_back_to_bytes_when_the_disk_cache_breaks() {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 32 * MIB);
    archive.seed([&segment]).await;
    let sidecar = on_socket(archive.node()).await;
    let cache = sidecar.node.data_dir().join("cache");
    assert!(files_under(&cache).is_empty());
    fs::remove_dir(&cache).unwrap();
    assert_eq!(scan(&sidecar, &segment).await.1, 0);
}
