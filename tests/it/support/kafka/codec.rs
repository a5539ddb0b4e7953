//! Compresses batches in the ways that Kafka's producers do.

use std::io::Write;

/// A compression codec, with each of its wire formats as a separate variant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    None,
    Gzip,
    /// Snappy with xerial framing, which the Java client writes.
    SnappyFramed,
    /// Snappy without framing, which librdkafka writes.
    SnappyRaw,
    Lz4,
    Zstd,
}

impl Codec {
    pub const ALL: [Self; 6] = [Self::None, Self::Gzip, Self::SnappyFramed, Self::SnappyRaw, Self::Lz4, Self::Zstd];

    /// Returns the codec's id, which is the low three bits of a batch's attributes.
    pub fn id(self) -> u8 {
        match self {
            Self::None => 0,
            Self::Gzip => 1,
            Self::SnappyFramed | Self::SnappyRaw => 2,
            Self::Lz4 => 3,
            Self::Zstd => 4,
        }
    }

    pub fn compress(self, magic: u8, plain: Vec<u8>) -> Vec<u8> {
        match self {
            Self::None => plain,
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(&plain).unwrap();
                encoder.finish().unwrap()
            }
            Self::SnappyFramed => {
                let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
                // Small blocks make even a short batch span several of them.
                for block in plain.chunks(64) {
                    let block = Self::SnappyRaw.compress(magic, block.to_vec());
                    framed.extend((block.len() as u32).to_be_bytes());
                    framed.extend(block);
                }
                framed
            }
            Self::SnappyRaw => snap::raw::Encoder::new().compress_vec(&plain).unwrap(),
            Self::Lz4 => {
                let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
                encoder.write_all(&plain).unwrap();
                let mut frame = encoder.finish().unwrap();
                if magic == 0 {
                    // Kafka before 0.10 wrongly included the frame's magic number in the header checksum.
                    frame[6] = (twox_hash::XxHash32::oneshot(0, &frame[..6]) >> 8) as u8;
                }
                frame
            }
            Self::Zstd => zstd::encode_all(&plain[..], 1).unwrap(),
        }
    }
}
