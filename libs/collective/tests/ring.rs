//! Real rings on loopback, one thread per member.

mod gang;

use std::net::TcpListener;
use std::sync::Barrier;

use tokio_util::sync::CancellationToken;
use willis_collective::{Collective, Membership, Ring, Wire};
use willis_random::Key;

use self::gang::in_gang;

fn values(rank: usize, len: usize) -> Vec<f32> {
    let mut stream = Key::new(rank as u64).stream();
    (0..len).map(|_| stream.normal()).collect()
}

#[test]
fn all_members_end_with_the_same_sum() {
    // Lengths below the gang's size, uneven ones, and one beyond any socket buffer.
    let lengths = [0, 1, 2, 7, 3_100_003];
    for size in 1..=4 {
        let results = in_gang(size, &CancellationToken::new(), |rank, mut ring| {
            lengths.map(|len| {
                let mut values = values(rank, len);
                ring.all_reduce(&mut values, Wire::F32).unwrap();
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
    let failed = in_gang(4, &CancellationToken::new(), |rank, mut ring| {
        rank == 1 || ring.all_reduce(&mut values(rank, 1_000_000), Wire::F32).is_err()
    });
    assert_eq!(failed, [true; 4]);
}

#[test]
fn unequal_lengths_fail() {
    let failed = in_gang(2, &CancellationToken::new(), |rank, mut ring| {
        ring.all_reduce(&mut values(rank, 10 + rank), Wire::F32).is_err()
    });
    assert_eq!(failed, [true; 2]);
}

#[test]
fn stopping_ends_the_wait_for_a_silent_member() {
    let (stop, formed, done) = (CancellationToken::new(), Barrier::new(2), Barrier::new(2));
    let failed = in_gang(2, &stop, |rank, mut ring| {
        formed.wait();
        stop.cancel();
        let failed = rank == 0 && ring.all_reduce(&mut [1.0], Wire::F32).is_err();
        done.wait();
        failed
    });
    assert_eq!(failed, [true, false]);
}

#[test]
fn bf16_gives_every_member_the_same_rounded_sum() {
    for size in 2..=4 {
        let results = in_gang(size, &CancellationToken::new(), |rank, mut ring| {
            let mut values = values(rank, 600_001);
            ring.all_reduce(&mut values, Wire::Bf16).unwrap();
            values
        });
        assert!(results.iter().all(|result| result == &results[0]));
        let terms: Vec<_> = (0..size).map(|rank| values(rank, 600_001)).collect();
        for (i, sum) in results[0].iter().enumerate() {
            let (exact, bound) =
                terms.iter().fold((0.0, 0.0), |(a, b), term| (a + term[i], b + term[i].abs()));
            // Each of `size` roundings is off by at most 2⁻⁸ of a partial sum.
            assert!((sum - exact).abs() <= size as f32 * bound / 256.0);
        }
    }
}

#[test]
fn a_broadcast_reaches_all_from_any_root() {
    let own =
        |rank: usize| -> Vec<u8> { (0..2_500_001).map(|i| (i * (rank + 1) % 251) as u8).collect() };
    in_gang(3, &CancellationToken::new(), |rank, mut ring| {
        for root in 0..3 {
            let mut bytes = own(rank);
            ring.broadcast(&mut bytes, root).unwrap();
            assert!(bytes == own(root));
        }
    });
}

#[test]
fn a_member_without_the_secret_is_not_admitted() {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let peers: Vec<_> = listeners.iter().map(|own| own.local_addr().unwrap().to_string()).collect();
    let stop = CancellationToken::new();
    std::thread::scope(|scope| {
        let members = [0, 1].map(|rank| {
            let membership = Membership { rank, peers: peers.clone(), secret: rank.to_string() };
            let (listener, stop) = (&listeners[rank], stop.clone());
            scope.spawn(move || Ring::form(listener, &membership, stop).is_err())
        });
        std::thread::sleep(std::time::Duration::from_millis(200));
        stop.cancel();
        assert!(members.into_iter().all(|member| member.join().unwrap()));
    });
}

#[test]
fn a_peer_that_cannot_be_reached_is_named() {
    let [listener, closed] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let peers = [&listener, &closed].map(|own| own.local_addr().unwrap().to_string()).into();
    drop(closed);
    let membership = Membership { rank: 0, peers, secret: "secret".into() };
    let broken = Ring::form(&listener, &membership, CancellationToken::new()).unwrap_err();
    assert_eq!(broken.unreachable, Some(1));
}
