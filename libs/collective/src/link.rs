//! Connecting two members of a gang, each of which proves that it knows the gang's secret.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use socket2::{SockRef, TcpKeepalive};
use tokio_util::sync::CancellationToken;

/// How often a wait looks whether its gang was stopped.
const POLL_MS: u16 = 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// A peer that is still in an earlier gang turns callers away. One that goes on doing so is a stranger.
const REJECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// Callers that may be silent at once; the oldest makes room.
const MOST_CALLERS: usize = 64;
/// A peer's step can take any time, so transfers have no deadline. Its kernel answers these probes
/// meanwhile, unless the network between the two is cut.
const PROBES: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(2))
    .with_interval(Duration::from_secs(1))
    .with_retries(4);

/// What the two ends of one link say. The secret is new for each gang, and does not travel.
pub(crate) struct Passwords {
    call: blake3::Hash,
    answer: blake3::Hash,
}

impl Passwords {
    pub fn new(secret: &str, caller: usize) -> Self {
        let key = blake3::derive_key("willis ring", secret.as_bytes());
        let word = |role| blake3::keyed_hash(&key, format!("{role} {caller}").as_bytes());
        Self { call: word("call"), answer: word("answer") }
    }
}

pub(crate) fn connect(
    peer: &str,
    words: &Passwords,
    stop: &CancellationToken,
) -> io::Result<TcpStream> {
    let mut first_rejection = None;
    loop {
        let attempts =
            peer.to_socket_addrs()?.map(|peer| TcpStream::connect_timeout(&peer, CONNECT_TIMEOUT));
        let mut stream = Err(io::Error::other("its name has no address"));
        for attempt in attempts {
            stream = attempt;
            if stream.is_ok() {
                break;
            }
        }
        let mut stream = stream?;
        let called = stream.write_all(words.call.as_bytes());
        let mut greeting = Greeting::new(stream)?;
        while called.is_ok() && !greeting.is_over {
            wait([(greeting.stream.as_fd(), PollFlags::POLLIN)], stop)?;
            if greeting.hears(&words.answer) {
                return Ok(greeting.stream);
            }
        }
        if first_rejection.get_or_insert_with(Instant::now).elapsed() > REJECTION_TIMEOUT {
            return Err(io::Error::other("what listens there is not of this gang"));
        }
        wait([], stop)?;
    }
}

/// Takes the first caller that knows the password. Others are strangers, or of another gang.
pub(crate) fn accept(
    listener: &TcpListener,
    words: &Passwords,
    stop: &CancellationToken,
) -> io::Result<TcpStream> {
    listener.set_nonblocking(true)?;
    let mut callers: Vec<Greeting> = Vec::new();
    loop {
        let sockets = callers.iter().map(|caller| caller.stream.as_fd()).chain([listener.as_fd()]);
        wait(sockets.map(|socket| (socket, PollFlags::POLLIN)), stop)?;
        if let Ok(caller) = listener.accept().and_then(|(stream, _)| Greeting::new(stream)) {
            callers.drain(..callers.len().saturating_sub(MOST_CALLERS));
            callers.push(caller);
        }
        if let Some(index) = callers.iter_mut().position(|caller| caller.hears(&words.call)) {
            let mut stream = callers.swap_remove(index).stream;
            stream.write_all(words.answer.as_bytes())?;
            return Ok(stream);
        }
        callers.retain(|caller| !caller.is_over);
    }
}

/// A new connection, of which the first bytes are awaited.
struct Greeting {
    stream: TcpStream,
    heard: Vec<u8>,
    is_over: bool,
}

impl Greeting {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&PROBES)?;
        Ok(Self { stream, heard: Vec::new(), is_over: false })
    }

    fn hears(&mut self, word: &blake3::Hash) -> bool {
        let missing = blake3::OUT_LEN - self.heard.len();
        let read = (&self.stream).take(missing as u64).read_to_end(&mut self.heard);
        self.is_over = !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        // In constant time.
        *word == self.heard[..]
    }
}

pub(crate) fn stopped() -> io::Error {
    io::Error::new(ErrorKind::Interrupted, "the gang was stopped")
}

/// Returns when a socket is ready, or after a moment.
pub(crate) fn wait<'a>(
    sockets: impl IntoIterator<Item = (BorrowedFd<'a>, PollFlags)>,
    stop: &CancellationToken,
) -> io::Result<()> {
    if stop.is_cancelled() {
        return Err(stopped());
    }
    let mut sockets: Vec<_> =
        sockets.into_iter().map(|(socket, events)| PollFd::new(socket, events)).collect();
    match nix::poll::poll(&mut sockets, POLL_MS) {
        Ok(_) | Err(nix::Error::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
