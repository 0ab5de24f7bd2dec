use std::io::Write;
use std::net::{TcpListener, TcpStream};

use tokio_util::sync::CancellationToken;
use willis_collective::{Membership, Ring};

/// What each member returns, given its rank and its ring.
pub fn in_gang<T: Send>(
    size: usize,
    stop: &CancellationToken,
    work: impl Fn(usize, Ring) -> T + Sync,
) -> Vec<T> {
    let listeners: Vec<_> = (0..size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let peers: Vec<_> =
        listeners.iter().map(|listener| listener.local_addr().unwrap().to_string()).collect();
    // A caller from another gang, which must not be taken for a neighbour.
    TcpStream::connect(&peers[0]).unwrap().write_all(&[7; 32]).unwrap();
    let _silent = TcpStream::connect(&peers[0]).unwrap();
    std::thread::scope(|scope| {
        let member = |(rank, listener)| {
            let membership = Membership { rank, peers: peers.clone(), secret: "secret".into() };
            let work = &work;
            scope
                .spawn(move || work(rank, Ring::form(listener, &membership, stop.clone()).unwrap()))
        };
        let members: Vec<_> = listeners.iter().enumerate().map(member).collect();
        members.into_iter().map(|member| member.join().unwrap()).collect()
    })
}
