package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.internal.v1.BlockFile;
import io.coldlog.internal.v1.MemorySlot;
import io.grpc.netty.shaded.io.netty.bootstrap.ServerBootstrap;
import io.grpc.netty.shaded.io.netty.channel.ChannelHandler.Sharable;
import io.grpc.netty.shaded.io.netty.channel.ChannelHandlerContext;
import io.grpc.netty.shaded.io.netty.channel.ChannelInboundHandlerAdapter;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.epoll.EpollServerDomainSocketChannel;
import io.grpc.netty.shaded.io.netty.channel.unix.DomainSocketAddress;
import io.grpc.netty.shaded.io.netty.channel.unix.FileDescriptor;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.zip.CRC32C;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests reads of shared memory, for which an ordinary file stands in so that the test can change it. */
class SidecarMemoryTest {
    private static final byte[] BLOCK = PluginFixture.randomBytes(1000);
    private static final long TAG = 77;

    private final EventLoopGroup eventLoop = Transport.EPOLL.newEventLoop();
    private final ByteBuffer buffer = ByteBuffer.allocate(BlockKey.BLOCK_BYTES);
    private volatile ChannelHandlerContext connection;
    private FileDescriptor descriptor;
    private Path file;
    private SidecarMemory memory;
    private BlockLoader loader;

    @Sharable
    private final class Sender extends ChannelInboundHandlerAdapter {
        @Override
        public void channelActive(ChannelHandlerContext context) {
            connection = context;
            context.writeAndFlush(descriptor);
        }
    }

    @BeforeEach
    void connect(@TempDir Path dir) throws Exception {
        file = Files.createFile(dir.resolve("memory"));
        descriptor = FileDescriptor.from(file.toFile());
        write(BLOCK, TAG);
        new ServerBootstrap()
                .group(eventLoop)
                .channel(EpollServerDomainSocketChannel.class)
                .childHandler(new Sender())
                .bind(new DomainSocketAddress(dir.resolve("s.mem").toFile()))
                .sync();
        memory = new SidecarMemory(new Address.Unix(dir.resolve("s").toString()), Transport.EPOLL, eventLoop);
        loader = new BlockLoader(memory, () -> 0);
        PluginFixture.await("the shared memory", memory::isAvailable);
    }

    @AfterEach
    void stop() throws IOException {
        eventLoop.shutdownGracefully();
        descriptor.close();
    }

    @Test
    void aReusedSlotIsRefusedEvenIfItsChecksumMatchesAndDoesNotPauseSharing() throws Exception {
        assertLoads();
        write(BLOCK, TAG + 1);
        for (int read = 0; read <= BlockLoader.MAX_CONSECUTIVE_FAILURES; read++) {
            assertThrows(IOException.class, () -> loader.load(block().build(), buffer));
        }
        assertTrue(loader.isUsable());
    }

    @Test
    void readsOfTheMemoryDoNotHideThatCacheFilesAreUnreadable() throws Exception {
        var unreadable = block().clearSlot().setPath(file + ".missing").build();
        for (int read = 0; read < BlockLoader.MAX_CONSECUTIVE_FAILURES; read++) {
            assertTrue(loader.isUsable());
            assertThrows(IOException.class, () -> loader.load(unreadable, buffer));
            assertLoads();
        }
        assertFalse(loader.isUsable());
    }

    @Test
    void aDamagedOrMisplacedSlotIsRefused() throws Exception {
        for (long position : List.of(-1L, 1L, 1L << 40)) {
            var misplaced = block().setSlot(block().getSlotBuilder().setPosition(position));
            assertThrows(IOException.class, () -> loader.load(misplaced.build(), buffer));
        }
        write(new byte[BLOCK.length], TAG);
        assertThrows(IOException.class, () -> loader.load(block().build(), buffer));
        Files.write(file, new byte[0]);
        assertThrows(IOException.class, () -> loader.load(block().build(), buffer));
    }

    @Test
    void theMemoryIsClosedWithItsConnectionAndReceivedAgain() throws Exception {
        connection.close();
        PluginFixture.await("the memory to close", () -> {
            try (var channel = memory.open()) {
                return channel == null;
            }
        });
        assertThrows(IOException.class, () -> loader.load(block().build(), buffer));
        PluginFixture.await("the shared memory", memory::isAvailable);
        assertLoads();
    }

    private void assertLoads() throws IOException {
        loader.load(block().build(), buffer);
        assertEquals(ByteBuffer.wrap(BLOCK), buffer.rewind());
    }

    private void write(byte[] block, long tag) throws IOException {
        Files.write(
                file,
                ByteBuffer.allocate(block.length + Long.BYTES)
                        .put(block)
                        .putLong(tag)
                        .array());
    }

    private static BlockFile.Builder block() {
        CRC32C checksum = new CRC32C();
        checksum.update(BLOCK);
        return BlockFile.newBuilder()
                .setLength(BLOCK.length)
                .setCrc32C((int) checksum.getValue())
                .setSlot(MemorySlot.newBuilder().setTagPosition(BLOCK.length).setTag(TAG));
    }
}
