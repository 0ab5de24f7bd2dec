//! Real rings on loopback, one thread per member.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};

use willis_collective::{Collective, Membership, Ring};
use willis_random::Key;

fn in_gang<T: Send>(
    size: usize,
    stop: &Arc<AtomicBool>,
    work: impl Fn(usize, Ring) -> T + Sync,
) -> Vec<T> {
    let listeners: Vec<_> = (0..size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let peers: Vec<_> = listeners.iter().map(|listener| listener.local_addr().unwrap()).collect();
    // A caller from another gang, which must not be taken for a neighbour.
    TcpStream::connect(peers[0]).unwrap().write_all(b"theirs").unwrap();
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

fn values(rank: usize, len: usize) -> Vec<f32> {
    let mut stream = Key::new(rank as u64).stream();
    (0..len).map(|_| stream.normal()).collect()
}

#[test]
fn all_members_end_with_the_same_sum() {
    // Lengths below the gang's size, uneven ones, and one beyond any socket buffer.
    let lengths = [0, 1, 2, 7, 3_100_003];
    for size in 1..=4 {
        let results = in_gang(size, &Arc::default(), |rank, mut ring| {
            lengths.map(|len| {
                let mut values = values(rank, len);
                ring.all_reduce(&mut values).unwrap();
                values
            })
        });
        assert!(results.iter().all(|result| result == &results[0]));
        for (sum, len) in results[0].iter().zip(lengths) {
            let terms: Vec<_> = (0..size).map(|rank| values(rank, len)).collect();
            let exact = |i: usize| terms.iter().map(|term| f64::from(term[i])).sum::<f64>();
            assert!((0..len).all(|i| (f64::from(sum[i]) - exact(i)).abs() < 2e-6));
        }
    }
}

#[test]
fn a_member_that_leaves_fails_all_others() {
    let failed = in_gang(4, &Arc::default(), |rank, mut ring| {
        rank == 1 || ring.all_reduce(&mut values(rank, 1_000_000)).is_err()
    });
    assert_eq!(failed, [true; 4]);
}

#[test]
fn unequal_lengths_fail() {
    let failed = in_gang(2, &Arc::default(), |rank, mut ring| {
        ring.all_reduce(&mut values(rank, 10 + rank)).is_err()
    });
    assert_eq!(failed, [true; 2]);
}

#[test]
fn stopping_ends_the_wait_for_a_silent_member() {
    let (stop, formed, done) = (Arc::<AtomicBool>::default(), Barrier::new(2), Barrier::new(2));
    let failed = in_gang(2, &stop, |rank, mut ring| {
        formed.wait();
        stop.store(true, Ordering::Relaxed);
        let failed = rank == 0 && ring.all_reduce(&mut [1.0]).is_err();
        done.wait();
        failed
    });
    assert_eq!(failed, [true, false]);
}
