//! A connection between two workers that gives up when its gang is told to stop.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// How often a blocked transfer looks at the stop flag.
const POLL: Duration = Duration::from_millis(50);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a caller may take to identify itself.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Waits without a deadline, since a peer's step can take any time: the coordinator watches the
/// workers, and stops the gang if one is lost.
#[derive(Debug)]
pub(crate) struct Link {
    stream: TcpStream,
    stop: Arc<AtomicBool>,
}

impl Link {
    pub fn connect(peer: SocketAddr, greeting: &[u8], stop: Arc<AtomicBool>) -> io::Result<Self> {
        let link = Self::new(TcpStream::connect_timeout(&peer, CONNECT_TIMEOUT)?, stop)?;
        (&link).write_all(greeting)?;
        Ok(link)
    }

    /// Takes the first caller that opens with `greeting`. Others are strangers, or left over from
    /// an earlier gang.
    pub fn accept(
        listener: &TcpListener,
        greeting: &[u8],
        stop: Arc<AtomicBool>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        loop {
            let (mut stream, _) = persist(&stop, || {
                listener.accept().inspect_err(|_| std::thread::sleep(Duration::from_millis(2)))
            })?;
            stream.set_nonblocking(false)?;
            stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
            let mut heard = vec![0; greeting.len()];
            if stream.read_exact(&mut heard).is_ok() && heard == greeting {
                return Self::new(stream, stop);
            }
        }
    }

    fn new(stream: TcpStream, stop: Arc<AtomicBool>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(POLL))?;
        stream.set_write_timeout(Some(POLL))?;
        Ok(Self { stream, stop })
    }

    /// Fails any transfer in progress, here and at the peer.
    pub fn close(&self) {
        // An error means that it is closed already.
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }
}

/// Repeats an operation that times out, until the gang is told to stop.
fn persist<T>(stop: &AtomicBool, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match attempt() {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                if stop.load(Ordering::Relaxed) {
                    return Err(io::Error::other("the gang was stopped"));
                }
            }
            outcome => return outcome,
        }
    }
}

impl Read for &Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        persist(&self.stop, || (&self.stream).read(buffer))
    }
}

impl Write for &Link {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        persist(&self.stop, || (&self.stream).write(buffer))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
