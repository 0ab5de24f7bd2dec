//! Recognising the public datasets' folders as they are shipped.

use willis_dataset::{Dataset, Layout};
use willis_store::Folder;

/// A folder of empty files, but for a description.
async fn open(files: &[String], description: Option<&str>) -> anyhow::Result<Dataset> {
    let root = tempfile::tempdir().unwrap();
    let folder = Folder::open(root.path().to_str().unwrap()).unwrap();
    let empty = files.iter().map(|name| (name.as_str(), ""));
    for (name, text) in empty.chain(description.map(|text| ("dataset.json", text))) {
        folder.put_object(name, text.to_owned().into()).await.unwrap();
    }
    Dataset::open(&folder.to_string(), &Default::default()).await
}

fn fill(patterns: &[&str], subject: &str, session: &str) -> Vec<String> {
    let (folder, case) = (format!("{subject}/{session}"), format!("{subject}_{session}"));
    patterns.iter().map(|pattern| pattern.replace("DIR", &folder).replace("CASE", &case)).collect()
}

#[tokio::test]
async fn every_release_of_isles() {
    let common = [
        "derivatives/DIR/CASE_msk.nii.gz",
        "derivatives/DIR/CASE_snp.png",
        "derivatives/DIR/._CASE_msk.nii.gz",
    ];
    for images in [
        ["DIR/dwi/CASE_dwi.nii.gz", "DIR/dwi/CASE_adc.nii.gz", "DIR/anat/CASE_FLAIR.nii.gz"],
        [
            "rawdata/DIR/dwi/CASE_dwi.nii.gz",
            "rawdata/DIR/dwi/CASE_adc.nii.gz",
            "rawdata/DIR/anat/CASE_FLAIR.nii.gz",
        ],
        [
            "a^b/rawdata/DIR/CASE_dwi.nii.gz",
            "a^b/rawdata/DIR/CASE_adc.nii",
            "a^b/rawdata/DIR/CASE_flair.nii.gz",
        ],
    ] {
        let files = ["ses-0001", "ses-0002"]
            .map(|session| fill(&[common, images].concat(), "sub-strokecase0001", session));
        let dataset = open(&files.concat(), None).await.unwrap();
        assert_eq!(
            (dataset.layout, dataset.hidden_files, dataset.layout_problems().0),
            (Layout::Isles, 2, vec![])
        );
        let cases: Vec<_> = dataset
            .cases
            .iter()
            .map(|case| (&*case.id, &*case.subject, case.images.len()))
            .collect();
        let subject = "sub-strokecase0001";
        assert_eq!(
            cases,
            [
                ("sub-strokecase0001_ses-0001", subject, 3),
                ("sub-strokecase0001_ses-0002", subject, 3)
            ]
        );
    }
}

#[tokio::test]
async fn both_arrangements_of_atlas() {
    let image = "DIR/anat/CASE_space-MNI152NLin2009aSym_T1w.nii.gz";
    let mask = "DIR/anat/CASE_space-MNI152NLin2009aSym_label-L_desc-T1lesion_mask.nii.gz";
    for (train, test) in
        [("Training/R001", "Testing/R005"), ("train/derivatives/ATLAS", "test/derivatives/ATLAS")]
    {
        let files = [
            fill(
                &[&format!("{train}/{image}"), &format!("{train}/{mask}")],
                "sub-r001s001",
                "ses-1",
            ),
            fill(
                &[&format!("{test}/{image}"), "MNI152NLin2009aSym.nii.gz"],
                "sub-r005s016",
                "ses-1",
            ),
        ];
        let dataset = open(&files.concat(), None).await.unwrap();
        assert_eq!(
            (dataset.layout, dataset.unlabelled, dataset.layout_problems().0),
            (Layout::Atlas, 1, vec![])
        );
        assert_eq!(
            dataset.cases.iter().map(|case| &case.id).collect::<Vec<_>>(),
            ["sub-r001s001_ses-1"]
        );
    }
}

#[tokio::test]
async fn missing_and_doubled_files_are_problems_until_excluded() {
    let files = [
        fill(&["CASE_dwi.nii.gz", "CASE_msk.nii.gz"], "sub-1", "ses-1"),
        fill(&["CASE_dwi.nii.gz"], "sub-2", "ses-1"),
        fill(&["CASE_dwi.nii.gz", "CASE_msk.nii.gz", "old/CASE_msk.nii.gz"], "sub-3", "ses-1"),
    ];
    let mut dataset = open(&files.concat(), None).await.unwrap();
    assert_eq!((dataset.cases.len(), dataset.layout_problems().0.len()), (1, 2));
    assert!(dataset.exclude(&["sub-4".into()]).is_err());
    dataset.exclude(&["sub-2_ses-1".into(), "sub-3".into()]).unwrap();
    assert_eq!((dataset.cases.len(), dataset.layout_problems().0.len()), (1, 0));
}

#[tokio::test]
async fn a_decathlon_task_with_two_channels() {
    let description = "\u{feff}{\"modality\": {\"0\": \"T2\", \"1\": \"ADC\"},\r
        \"labels\": {\"0\": \"background\", \"10\": \"TZ\", \"2\": \"PZ\"}, \"test\": [\"./imagesTs/p_9.nii.gz\"],
        \"training\": [{\"image\": \"/imagesTr/p_2.nii\", \"label\": \"/labelsTr/p_2.nii\"},
                       {\"image\": \"./imagesTr/p_1.nii.gz\", \"label\": \"./labelsTr/p_1.nii.gz\"},
                       {\"image\": \"./imagesTr/p_3.nii.gz\", \"label\": \"./labelsTr/p_3.nii.gz\"}]}";
    let files = [
        "imagesTr/p_2.nii",
        "labelsTr/p_2.nii",
        "imagesTr/p_1.nii.gz",
        "labelsTr/p_1.nii.gz",
        "labelsTr/p_3.nii.gz",
    ];
    let dataset = open(&files.map(String::from), Some(description)).await.unwrap();
    assert_eq!(
        (dataset.layout, dataset.labelling.values(), dataset.unlabelled),
        (Layout::Decathlon, vec![2, 10], 1)
    );
    assert_eq!(dataset.cases.iter().map(|case| &case.id).collect::<Vec<_>>(), ["p_1", "p_2"]);
    assert_eq!(dataset.cases[0].images["ADC"].frame, 1);
    let problems = dataset.layout_problems().0;
    assert!(problems.len() == 1 && problems[0].file.ends_with("imagesTr/p_3.nii.gz"));
}
