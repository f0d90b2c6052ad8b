layers: 96
width: 12288
heads: 96
vocabulary: 51200
